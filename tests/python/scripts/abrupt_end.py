"""Ends while autograd's thread still holds the Python objects of the last backward."""

import atexit
import contextvars
import os
import time

import torch


class SlowToFree:
    def __del__(self):
        time.sleep(0.5)
        print("freed", flush=True)


def give_way(_gradient):
    os.sched_setaffinity(0, core)
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


core = {min(os.sched_getaffinity(0))}
os.sched_setaffinity(0, core)
atexit.register(print, "ending")
model = torch.nn.Linear(8, 8).cuda()
loss = model(torch.ones(8, device="cuda")).sum()
loss.register_hook(give_way)
held = contextvars.ContextVar("held")
token = held.set(SlowToFree())
loss.backward()
held.reset(token)
