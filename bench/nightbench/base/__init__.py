"""What every floor needs: errors, files, masking, the console and signals."""
