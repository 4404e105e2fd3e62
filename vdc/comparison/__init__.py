"""Compare Visual Edits: a contact sheet of several edits on several images."""
