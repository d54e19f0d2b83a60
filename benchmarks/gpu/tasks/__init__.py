"""The tasks. A class has one kind of task's data, jaxreg job, answer and peers."""
