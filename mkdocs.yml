site_name: fieldwise
site_dir: build/manual
theme:
  name: material
  font: false
