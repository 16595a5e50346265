"""Gradients, local steps and validation scores of a task's model on a site's examples."""
