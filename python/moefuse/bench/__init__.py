"""`moefuse bench`: a training step, checked and then timed beside its peers."""
