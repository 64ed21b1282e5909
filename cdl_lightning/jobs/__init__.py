"""The ready-made jobs. Each folder has one job's plan, stages, head, estimator and report."""
