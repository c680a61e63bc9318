"""Times, noisy batches, loss weights and the posterior."""
