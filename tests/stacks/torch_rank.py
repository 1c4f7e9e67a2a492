import time

import torch
import torch.distributed as distributed

distributed.init_process_group("gloo")
data = torch.zeros(1 << 16)
while True:
    distributed.all_reduce(data)
    time.sleep(0.05)
