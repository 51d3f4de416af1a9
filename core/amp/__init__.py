"""The mixed-precision plan: a precision and a reason for each op."""
