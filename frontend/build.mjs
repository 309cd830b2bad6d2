// Writes the scripts that the plugin serves: the tab, and its worker for regular expressions. The same sources and lock file give the same bytes.
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { gzipSync } from "node:zlib";
import { build } from "esbuild";

const MOST_GZIPPED_BYTES = 150_000;
const here = import.meta.dirname;
// The notices below find packages by their paths, which must start with node_modules even if that is a link.
const paths = { absWorkingDir: here, preserveSymlinks: true };
const shared = { ...paths, bundle: true, minify: true, write: false, legalComments: "none" };

const stylesAsText = {
  name: "styles-as-text",
  setup(bundler) {
    bundler.onLoad({ filter: /\.css$/ }, async ({ path }) => {
      const { outputFiles } = await build({ ...shared, entryPoints: [path] });
      return { contents: outputFiles[0].text, loader: "text" };
    });
  },
};

/** The bundled packages' licences ask that their notices travel with the code. */
function notices(inputs) {
  const names = inputs.map((path) => path.match(/^node_modules\/((?:@[^/]+\/)?[^/]+)/)?.[1]).filter(Boolean);
  return [...new Set(names)].sort().map((name) => {
    const folder = join(here, "node_modules", name);
    const licence = readdirSync(folder).find((file) => /^licen[sc]e/i.test(file));
    return `/*! ${name}\n\n${readFileSync(join(folder, licence), "utf8").replaceAll("\r", "").trim()}\n*/\n`;
  });
}

async function script(entry, format) {
  const options = { entryPoints: [entry], format, target: "es2022", metafile: true, plugins: [stylesAsText] };
  const { outputFiles, metafile } = await build({ ...shared, ...options });
  return outputFiles[0].text + notices(Object.keys(metafile.inputs)).join("");
}

const scripts = {
  "index.js": await script("src/index.tsx", "esm"),
  "matcher.js": await script("src/tree/matcher.ts", "iife"),
};
const size = Object.values(scripts).reduce((sum, text) => sum + gzipSync(text).length, 0);
if (size > MOST_GZIPPED_BYTES) {
  console.error(`The bundle is ${size} bytes gzipped, over the limit of ${MOST_GZIPPED_BYTES}.`);
  process.exit(1);
}
for (const [name, text] of Object.entries(scripts))
  writeFileSync(join(here, "../tb_debugger_plugin/static", name), text);
console.log(`static/: ${(size / 1000).toFixed(1)} kB gzipped`);
