"""Everything in the worker that needs torch: tasks, models, gradients and local steps."""
