import contextlib
import io
import json

from dist_tiedsave.cli.main import main


def text(*args, status=0):
    """Runs a command, checks its exit status, and returns all that it printed."""
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        code = main([str(arg) for arg in args])
    assert code == status, printed.getvalue()
    return printed.getvalue()


def cli(*args, status=0):
    """The same with --json, parsed. `status` may be a tuple of those allowed."""
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed):
        code = main([*map(str, args), "--json"])
    assert code in (status if isinstance(status, tuple) else (status,)), printed.getvalue()
    return json.loads(printed.getvalue())


def findings(path):
    return {finding["kind"]: finding for finding in cli("verify", path, status=1)["findings"]}
