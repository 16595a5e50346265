"""The executor for tasks that need torch: Python tasks, YOLO and vertical jobs."""
