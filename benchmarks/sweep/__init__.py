"""Every feature at several sizes, timed against its fastest peer. See docs/performance.md."""
