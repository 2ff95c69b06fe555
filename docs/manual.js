// The search takes a leading hyphen to mean "without this word", so a flag such as --threads would find nothing.
document.addEventListener("input", ({ target }) => {
  if (target.matches(".md-search__input") && /(^|\s)--\w/.test(target.value)) {
    target.value = target.value.replace(/(^|\s)--(?=\w)/g, "$1");
  }
}, true);
