"""One site's training on several GPUs or machines, through torch.distributed.

The worker is rank 0. It alone samples, adds noise, steps the optimiser and answers the daemon.
The other ranks only add up the gradients of the examples that it assigns to them.
"""
