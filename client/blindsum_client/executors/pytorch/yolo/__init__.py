"""The built-in task of kind `yolo`. Only `library` imports Ultralytics, and only when asked."""
