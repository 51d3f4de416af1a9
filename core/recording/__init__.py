"""What `ampify record` loads into the user's own Python, to save what each model is fed.

That Python may be as old as 3.8 and have no ampify, so these files import only one another, the
standard library and NumPy.
"""
