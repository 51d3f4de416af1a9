"""What programs are fed: arrays and files, checked and cut into batches."""
