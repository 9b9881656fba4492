"""The built-in web page: a chat and a dashboard.

`routes.py` serves the files in `static/`, where `index.html` loads `main.js`.
"""
