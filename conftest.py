import os

# Set before LAPACK loads. Its threads spin while they wait, which slows every small
# factorisation a hundredfold when test workers share the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
