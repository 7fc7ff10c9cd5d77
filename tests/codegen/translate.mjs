// Translates each WGSL file of a folder to Metal and HLSL beside it, and prints what naga refuses.
import { readdirSync, readFileSync, writeFileSync } from "node:fs";

const [naga, folder] = process.argv.slice(2);
const { translate } = await import(naga);
const languages = { msl: { langVersion: [2, 1] }, hlsl: { shaderModel: "5_1" } };
for (const file of readdirSync(folder).filter((name) => name.endsWith(".wgsl"))) {
  const source = readFileSync(`${folder}/${file}`, "utf8");
  for (const [to, options] of Object.entries(languages)) {
    try {
      writeFileSync(`${folder}/${file.replace(/wgsl$/, to)}`, translate({ from: "wgsl", to, source, options }));
    } catch (error) {
      console.log(`${file} to ${to}: ${error.formatted ?? error}`);
    }
  }
}
