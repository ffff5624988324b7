# The site's settings. site.py adds the navigation.
site_name: axo-core
docs_dir: pages
site_dir: html
extra_css: [docs/site.css]
validation:
  invalid_links: true
  invalid_link_anchors: true
theme:
  font: false  # no request leaves the site
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
# Only what a repository's viewer shows too.
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
