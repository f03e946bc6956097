from dist_tiedsave.cli.main import run

run()
