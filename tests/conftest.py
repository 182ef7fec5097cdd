import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the tests already use every core
