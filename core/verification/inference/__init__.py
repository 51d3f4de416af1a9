"""Runs inference programs: to compare a conversion with its original, and to calibrate one."""
