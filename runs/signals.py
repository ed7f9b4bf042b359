from django.dispatch import Signal

# Sent with `run` and its aggregate when a run or a retry has no work left, and again after a crash.
# Receivers write inside `lock_for_completion`. Their amendments are part of the final gate.
run_completing = Signal()

# Sent with `run` in the transaction that completes it, before gating. Receivers must be fast.
run_completed = Signal()

# Sent with `run` outside a transaction, before its rows are deleted, and again after a crash.
run_deleting = Signal()

# Sent with `run` and an assertion's `name`. policies.evidence defines what a receiver returns.
calibration_requested = Signal()

# Sent with `run` on save: with `ended=True` when it ends, and on each later change of its gate.
gate_changed = Signal()
