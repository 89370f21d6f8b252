"""One module per task: its options, and the function that returns its document.

Listing the tasks imports every module here, so each imports the floors below only inside its functions.
"""
