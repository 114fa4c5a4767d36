"""A GPU that is only pretended, on which raybat's CUDA branches run. Import this package before torch.

Autograd asks the CUDA runtime for a device and a context. A library of two functions, loaded first, says there are.
"""

import ctypes
import os
import subprocess
import sys
import tempfile

_STUB = """
signed char devices = 0;
signed char device_count(void) __asm__("_ZN3c104cuda12device_countEv");  /* c10::cuda::device_count */
signed char device_count(void) { return devices; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = 0; *active = 1; return 0; }
"""

if "torch" in sys.modules:
    raise ImportError("support.simulated_gpu must be imported before torch, in a process of its own.")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
with tempfile.TemporaryDirectory() as _folder:
    _build = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", f"{_folder}/stub.so", "-xc", "-"]
    subprocess.run(_build, input=_STUB, text=True, check=True)
    DEVICE_COUNT = ctypes.c_byte.in_dll(ctypes.CDLL(f"{_folder}/stub.so", ctypes.RTLD_GLOBAL), "devices")
