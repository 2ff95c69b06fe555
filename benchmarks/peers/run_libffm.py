"""Train LIBFFM, which prints its own timings: TRAIN TEST SETTINGS_JSON. OMP_NUM_THREADS sets threads.

With an empty TEST it validates nothing, and saves its model.
"""

import ctypes
import json
import sys
import time
from pathlib import Path

import pylibffm

# pylibffm does not wrap LIBFFM's text reader, but exports it: ffm_read_problem_to_disk(string, string).
READER = "_ZN3ffm24ffm_read_problem_to_diskENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEES5_"


class CppString(ctypes.Structure):
    _fields_ = (("text", ctypes.c_char_p), ("size", ctypes.c_size_t), ("buffer", ctypes.c_size_t * 2))


def convert(text_file):
    binary = text_file + ".libffm"
    Path(binary).unlink(missing_ok=True)
    paths = [CppString(path.encode(), len(path.encode())) for path in (text_file, binary)]
    getattr(ctypes.CDLL(pylibffm.wrapper.__file__), READER)(*map(ctypes.byref, paths))
    return binary


train, test, settings = sys.argv[1:]
test = test and convert(test)
start = time.perf_counter()
train = convert(train)
print(f"parse seconds: {time.perf_counter() - start}", flush=True)
model = pylibffm.train_with_bin(train, {"auto_stop": bool(test), **json.loads(settings)}, test)
if not test:
    model.save("libffm.model")
    print(f"whole seconds: {time.perf_counter() - start}", flush=True)
