/**
 * Declares TensorBoard's own fonts in the iframe. The host names them from the server's root, which
 * is wrong under a path prefix, so they are named again from the iframe's address.
 */
export function borrowFonts(): void {
  const folder = new URL("../font-roboto/", location.href).href;
  const inline = [...window.parent.document.styleSheets].filter((sheet) => !sheet.href);
  const faces = inline
    .flatMap((sheet) => [...sheet.cssRules].map((rule) => rule.cssText))
    .filter((rule) => rule.startsWith("@font-face"));
  const sheet = document.createElement("style");
  sheet.textContent = faces.join("\n").replace(/url\("[^"]*font-roboto\//g, `url("${folder}`);
  document.head.append(sheet);
}
