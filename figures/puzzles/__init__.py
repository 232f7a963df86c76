"""The tutorial's kernel puzzles, and a safe way to run a kernel that may be wrong.

catalogue.py   what each puzzle's kernel is given, and what it must produce
solutions.py   the answers, which the tutorial lists and the tests run
checker.py     `attempt` and `solution`, which the tutorial's cells call
comparison.py  which elements of an output are wrong
guard.py       `guarded`, for any other kernel
sandbox/       the processes in which all of those kernels run

The statements and the skeletons are cells of annotated_mamba.py.
"""
