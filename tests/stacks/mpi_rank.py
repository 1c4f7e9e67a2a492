"""The first and the third rank take turns to broadcast through the libmpi named. All sleep where MPI would spin."""

import ctypes
import itertools
import sys
import time

mpi = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
if hasattr(mpi, "ompi_mpi_comm_world"):
    world, byte = (ctypes.byref(ctypes.c_char.in_dll(mpi, f"ompi_mpi_{n}")) for n in ("comm_world", "byte"))
else:
    world, byte = 0x44000000, 0x4C00010D

mpi.MPI_Init(None, None)
data, status = ctypes.create_string_buffer(1 << 18), ctypes.create_string_buffer(64)
request, done = ctypes.c_void_p(), ctypes.c_int()
for root in itertools.cycle((0, 2)):
    mpi.MPI_Ibcast(data, len(data), byte, root, world, ctypes.byref(request))
    while mpi.MPI_Test(ctypes.byref(request), ctypes.byref(done), status) == 0 and not done:
        time.sleep(0.002)
    time.sleep(0.05)
