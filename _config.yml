title: Bytes in Flight
author: the Bytes in Flight authors
copyright: "2027"

only_build_toc_files: true
exclude_patterns: [".*", _build, workbook, "**.ipynb_checkpoints"]
execute:
  execute_notebooks: "off" # nbval runs the labs; the book shows their stored outputs.

parse:
  myst_enable_extensions: [colon_fence, deflist, dollarmath]

sphinx:
  recursive_update: true
  extra_extensions: [sphinx-mathjax-offline, sphinx.ext.autodoc, sphinx.ext.napoleon]
  local_extensions:
    course: book/_ext
  config:
    autodoc_typehints: none
    html_static_path: [book/_static]
    html_css_files: [course.css]
    html_theme_options:
      navbar_persistent: [] # Otherwise the sidebar button does nothing.
      use_download_button: false # A downloaded lab would hold its solutions.
    myst_heading_anchors: 3
