import re
from urllib.parse import urljoin

from stoker.frontend.page.routes import STATIC, is_page_path

# What one file asks the browser to load: a script, a style sheet, an image or a module.
REFERENCE = re.compile(r'(?:src=|href=|from |import )"([^"#]+)"')
TYPES = {"/": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}


def test_the_page_loads_all_of_its_files_and_no_others(scripted):
    paths = ["/"]
    for path in paths:
        with scripted.connect(path) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        assert response.status == 200
        assert is_page_path(path)
        assert response.headers.get_content_type() == TYPES[path.rpartition(".")[2]]
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]
        for reference in REFERENCE.findall(text):
            assert not re.match(r"/|\w+:", reference), "it would fail under a proxy's prefix"
            if (found := urljoin(path, reference)) not in paths:
                paths.append(found)
    assert len(paths) == sum(file.is_file() for file in STATIC.rglob("*"))


def test_nothing_beside_its_files_is_served(scripted):
    for path in ("/page/routes.py", "/page/../routes.py", "/page/%2e%2e%2froutes.py", "/page/chat"):
        assert scripted.request(path)[0] == 404
        assert not is_page_path(path)
