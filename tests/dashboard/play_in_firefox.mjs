// Plays a study of two games in Firefox, which Playwright can drive only in its own patched build.
// Arguments: Firefox's path, the study's link, a script for the page, and each game's keys as JSON.

import { setTimeout } from "node:timers/promises";
import { launch } from "puppeteer-core";

const TIMEOUT_MS = 120_000;
const [executablePath, link, pageScript, keysJson] = process.argv.slice(2);
const browser = await launch({ browser: "firefox", executablePath, timeout: TIMEOUT_MS });
try {
  const page = await browser.newPage();
  page.setDefaultTimeout(TIMEOUT_MS);

  // `waitForFunction` needs `eval`, which the page's Content-Security-Policy forbids.
  async function waitForNotice(expected) {
    const deadline = Date.now() + TIMEOUT_MS;
    for (let text = ""; !text.includes(expected); text = await page.evaluate("document.querySelector('#notice').textContent")) {
      if (Date.now() > deadline) throw new Error(`expected a notice with "${expected}", but it has "${text}"`);
      await setTimeout(100);
    }
  }

  await page.evaluateOnNewDocument(pageScript);
  await page.goto(link);
  await waitForNotice("Start");
  await page.click("#notice button");
  for (const keys of JSON.parse(keysJson)) {
    await waitForNotice("Your turn to mine");
    await page.keyboard.press(" ");
    await page.keyboard.press("Enter");
    for (const key of keys) await page.keyboard.press(key);
  }
  await waitForNotice("Your completion code");
} finally {
  await browser.close();
}
