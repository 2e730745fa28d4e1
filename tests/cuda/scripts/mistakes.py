"""Makes, in plain PyTorch, the mistakes that the stand-in is there to catch. Prints how each ended."""

import ctypes
import os

import torch


def in_child(work):
    if (child := os.fork()) == 0:
        try:
            work()
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def error_of(work):
    try:
        work()
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return "none"


matrix = torch.arange(64.0).view(8, 8).cuda()
print("copied:", matrix.cpu().sum().item())
print("computed:", (matrix + 1).cpu().sum().item())
print("touched:", in_child(lambda: ctypes.string_at(matrix.data_ptr(), 4)))
in_child(matrix[0, 0].item)
print("too large:", error_of(lambda: torch.empty(13 << 30, dtype=torch.uint8, device="cuda")))
storage = torch._C._construct_storage_from_data_pointer(1 << 20, matrix.device, matrix.nbytes)
print("paged out:", error_of(lambda: matrix @ matrix.new_empty(0).set_(storage).view(8, 8)))
