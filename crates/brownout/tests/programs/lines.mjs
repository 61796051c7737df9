// Changes files in each way that Node offers. The line that changes a file holds the file's name.
import { execFileSync } from 'node:child_process';
import fs, { writeFileSync } from 'node:fs';
import fsp from 'node:fs/promises';
import { fileURLToPath } from 'node:url';
import { Worker, isMainThread } from 'node:worker_threads';

const self = fileURLToPath(import.meta.url);
const large = Buffer.alloc(600_000, 1);

if (!isMainThread) {
  await fsp.writeFile('in_worker', 'x');
} else if (process.argv[2] === 'child') {
  writeFileSync('in_child', 'x');
} else {
  writeFileSync('synchronous', 'x');
  await new Promise((done) => fs.writeFile('with_callback', 'x', done));
  await Promise.all([
    fsp.writeFile('first_promise', large),
    fsp.appendFile('second_promise', 'x'),
    fsp.copyFile('synchronous', 'copied'),
  ]);
  const stream = fs.createWriteStream('streamed');
  await new Promise((done) => stream.write('x', done)); // streamed
  await new Promise((done) => stream.end(done));
  await fsp.rename('with_callback', 'renamed');
  await fsp.rm('renamed', { recursive: true });
  // These requests fill the script's log several times.
  for (let count = 0; count < 200; count++) await fsp.unlink('absent/'.repeat(300)).catch(() => {});
  await fsp.mkdir('after_refill');
  await new Promise((done) => new Worker(self, { execArgv: [] }).on('exit', done));
  execFileSync(process.execPath, [self, 'child'], { env: {} });
}
