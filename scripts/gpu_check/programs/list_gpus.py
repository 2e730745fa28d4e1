"""Prints the visible GPUs as JSON. It asks the driver itself, so that it sees whatever library dt would be given."""

import ctypes
import json
import sys

try:
    driver = ctypes.CDLL("libcuda.so.1")
except OSError as error:
    sys.exit(f"there is no driver: {error}")


def call(function: str, *arguments: object) -> None:
    if status := getattr(driver, function)(*arguments):
        sys.exit(f"{function} failed with CUDA error {status}")


count, device, size = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
name = ctypes.create_string_buffer(256)
gpus = []
call("cuInit", 0)
call("cuDeviceGetCount", ctypes.byref(count))
for index in range(count.value):
    call("cuDeviceGet", ctypes.byref(device), index)
    call("cuDeviceGetName", name, len(name), device)
    call("cuDeviceTotalMem_v2", ctypes.byref(size), device)
    gpus.append({"name": name.value.decode(), "memory": size.value})
print(json.dumps(gpus))
