"use strict";

for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => sortRows(button.parentNode));
}

// Sorts by the column of `header`, alternating the direction. Empty cells are last in both directions.
function sortRows(header) {
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  const getText = (row) => row.cells[header.cellIndex].textContent;
  const compareTexts = (first, second) => first - second || first.localeCompare(second, "en", { numeric: true });
  const compareRows = (first, second) => !getText(first) - !getText(second) || sign * compareTexts(getText(first), getText(second));
  for (const cell of header.parentNode.cells) cell.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  const tableBody = document.querySelector("tbody");
  tableBody.append(...[...tableBody.rows].sort(compareRows));
}
