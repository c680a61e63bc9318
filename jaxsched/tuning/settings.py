"""Every hand-set number of the fit. benchmarks/ablation.py measures what each stage earns."""

HELD_OUT = 4
"""One example in so many is kept out of the fit, to check it."""

SKETCH = 2**17
"""How many numbers of a batch the fit reads. A few dozen coefficients need no more."""

LEAST_SIGMA = 2e-3
"""The teacher's last level on a schedule that goes down to sigma = 0."""

BEND = 0.6
"""Even positions give steps in angle that are 1 + 2 BEND times as long at the clean end."""

TEACHER_STEPS = (24, 50)
"""The teacher takes a third of ``max_calls`` within these limits, or 3 for each row if more."""

CONVERGED = 0.25
"""The largest error of the teacher, as a share of the best stock solver's."""

HISTORY = 4
"""The earlier estimates that a row may use. Each costs a copy of the batch while sampling."""

FIRST_STEP = 0.5
"""The share of a step that is taken from pure noise with no evaluation."""

SENSITIVE_SCALE = 6.0
"""The standard deviation of the directions that decide a sample, in that of one coordinate."""

STATE_WEIGHT = 0.5
"""What an error in x counts beside one in the sample, which it reaches only by the network."""

KNOTS = 12
"""The gaps between the levels of a longer plan follow a curve through so many."""

DIFFERENCE = 0.05
"""The finite-difference step of a position, as a share of one step."""

DAMPING = 0.1
"""Marquardt's damping, as a share of the diagonal."""

TRUST = 10.0
"""The trust region: the most finite-difference steps by which one update moves a parameter."""

LEARNING_RATE = 0.05
"""The most by which a gradient step changes a typical example's loss, as a share of the loss."""

WINDOWS = (10, 50)
"""The gradient steps over which the momentum, and the Fisher matrix, are averaged."""

FISHER_DAMPING = 1e-4
"""What is added to that matrix, as a share of its diagonal."""
