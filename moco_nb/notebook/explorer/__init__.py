"""The explorers: one viewer in JavaScript, fed by a kernel or by data in the same file."""
