/* eslint-disable */
// A crash test for `brownout run`. Keep all data in the working directory.
// Import your own code like this: import { Store } from "../src/store.js";
import fs from "node:fs";
import process from "node:process";

async function save(count) {
  // YOUR CODE: save a version of the data that depends on `count`.
  const file = fs.openSync("draft", "w");
  fs.writeFileSync(file, `count ${count}\n`);
  fs.fsyncSync(file);
  fs.closeSync(file);
  fs.renameSync("draft", "state");
  const directory = fs.openSync(".", "r");
  fs.fsyncSync(directory); // Remove this line to see a finding.
  fs.closeSync(directory);
}

async function load() {
  // YOUR CODE: open the data as your program does after a restart, and return all of it.
  return fs.readFileSync("state", "utf8");
}

async function main(step) {
  if (step === "setup") {
    await save(0);
  } else if (step === "write") {
    for (const count of [1, 2]) {
      await save(count);
      process.stdout.write(`saved ${count}\n`);
    }
  } else {
    process.stdout.write(`${JSON.stringify(await load())}\n`);
  }
  process.exitCode = 0;
}

process.exitCode = 1; // The step fails if main() never finishes.
main(process.argv[2]).catch((error) => {
  console.error(error);
  process.exit(1);
});
