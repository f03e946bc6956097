"""Registers what a program builds, with no change to its code: the side of `dist-tiedsave run` inside the command.

startup/sitecustomize.py   Python runs it first. It waits for the import of a framework
constructors.py            tells when a Trainer, an Accelerator or an engine has been built
registering.py             registers those, and stops a run in which an option cannot act
relay.py                   has a launcher pass signals on to the processes that train

None of these imports torch until the program has.
"""
