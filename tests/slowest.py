"""Prints the slowest files and tests in one of pytest's JUnit reports: `python -m tests.slowest REPORT`."""

import sys
from collections import Counter
from xml.etree import ElementTree

SHOWN = 25


def main(report):
    files, tests = Counter(), Counter()
    for case in ElementTree.parse(report).iter("testcase"):
        file, seconds = f"{case.get('classname').replace('.', '/')}.py", float(case.get("time"))
        files[file] += seconds
        tests[f"{file}::{case.get('name').partition('[')[0]}"] += seconds
    print(f"{files.total():.0f} s over all workers")
    for title, durations in {"Files": files, "Tests, each with all its cases": tests}.items():
        print(f"\n{title}")
        for name, seconds in durations.most_common(SHOWN):
            print(f"{seconds:6.0f} s  {name}")


if __name__ == "__main__":
    main(sys.argv[1])
