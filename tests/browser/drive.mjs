// Drives the reports in the current folder in Chromium: the one on PATH, or $CHROMIUM.
import assert from "node:assert/strict";
import { execSync } from "node:child_process";
import { pathToFileURL } from "node:url";
import { chromium } from "playwright-core";

const executablePath = process.env.CHROMIUM ?? execSync("command -v chromium").toString().trim();
const browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
const page = await browser.newPage({ viewport: { width: 1400, height: 900 } });
const trouble = [];
page.on("console", (message) => trouble.push(message.text()));
page.on("pageerror", (error) => trouble.push(error.message));
page.on("dialog", (dialog) => trouble.push(dialog.message()) && dialog.dismiss());
page.on("request", (request) => request.isNavigationRequest() || trouble.push(request.url()));

const open = (name) => page.goto(pathToFileURL(name).href);
const names = () => page.locator("#rows .name").allTextContents();
const selected = () => page.locator("#detail h2").textContent();
const flame = (name) => page.locator(".flame", { hasText: name });
const width = async (name) => (await flame(name).boundingBox()).width;

try {
  await open("sample.html");
  assert.deepEqual((await names()).slice(0, 2), ["hot_static", "smp_warm"]);
  assert.match(await page.locator("#detail .sampled").textContent(), /74\.5%.*24.*SPIN/);

  // Sort and search.
  await page.getByRole("button", { name: "Calls" }).click();
  assert.equal((await names())[0], "smp_tick");
  await page.keyboard.press("/");
  await page.keyboard.type("smp_p");
  assert.deepEqual(await names(), ["smp_ping", "smp_pong"]);
  await page.keyboard.press("Enter");
  await page.keyboard.press("ArrowDown");
  assert.equal(await selected(), "smp_pong");
  await page.keyboard.press("Escape");
  assert.equal((await names()).length, 7);

  // Zoom, and one selection in all views and in the URL.
  const narrow = await width("smp_warm");
  await flame("smp_warm").click();
  assert.ok((await width("smp_warm")) > 3.5 * narrow);
  await page.reload();
  assert.equal(await selected(), "smp_warm");
  assert.ok((await width("smp_warm")) > 3.5 * narrow);
  assert.equal(await page.locator("#rows .selected .name").textContent(), "smp_warm");
  await page.locator("#flame").focus();
  await page.keyboard.press("ArrowUp");
  await page.keyboard.press("Enter");
  assert.equal(await selected(), "smp_outer");
  assert.equal(await width("smp_warm"), narrow);
  await page.locator("#detail").getByRole("button", { name: "hot_static" }).click();
  await page.getByRole("button", { name: "Call graph" }).click();
  assert.match(await page.locator(".node.selected").textContent(), /hot_static/);
  await page.locator(".node", { hasText: "smp_leaf" }).press("Enter");
  assert.equal(await selected(), "smp_leaf");

  const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  const light = await background();
  await page.emulateMedia({ colorScheme: "dark" });
  assert.notEqual(await background(), light);
  await page.locator("#theme").click();
  assert.equal(await background(), light);

  await open("hostile.html");
  await page.getByRole("button", { name: "Call graph" }).click();
  assert.ok((await selected()).startsWith('=1+1</script><img src=x onerror=alert(1)>";{'));
  assert.equal(await page.locator("img").count(), 0);

  await open("large.html");
  assert.ok((await names()).length < 200);
  await page.locator("#table-scroll").press("End");
  assert.equal(await page.locator("#rows .selected .name").textContent(), await selected());
  await page.locator("#search").fill("f4999");
  assert.deepEqual(await names(), ["f4999"]);
  await page.getByRole("button", { name: "Call graph" }).click();
  assert.match(await page.locator("#picture-hint").textContent(), /Left out: 4964 functions/);

  await open("stacks.html");
  assert.equal(await page.locator("#columns").getByText("Calls").count(), 0);
  assert.match(await page.locator("#objects").textContent(), /libshares\.so/);

  // The hottest line of source is on the first screen, and Back undoes a step.
  await open("sample.html");
  const hottest = await page.locator("#detail .hottest").boundingBox();
  assert.ok(hottest.y > 0 && hottest.y + hottest.height < 900);
  await flame("smp_warm").click();
  await page.locator("#rows .name", { hasText: "smp_leaf" }).click();
  await page.goBack();
  assert.equal(await selected(), "smp_warm");
  await page.goBack();
  assert.equal(await width("smp_warm"), narrow);

  await open("overhead.html");
  assert.equal(await selected(), "smp_warm");

  // It computes for 0.5 s, and then sleeps for 1 s.
  await open("wall.html");
  const cells = (name) => page.locator("#rows tr", { hasText: name }).first().locator("td").allTextContents();
  const whole = await cells("compute");
  assert.deepEqual(whole.slice(0, 5), ["32.3%", "0.488 s", "", "33.1%", "1"]);
  await page.getByLabel("Running or waiting").selectOption("Waiting");
  assert.equal(await flame("compute").count(), 0);
  assert.equal((await cells("rest"))[3], "66.4%");
  await page.getByRole("button", { name: "Show all" }).click();
  assert.deepEqual(await cells("compute"), whole);
  const strip = await page.locator("#strip").boundingBox();
  await page.mouse.move(strip.x + 1, strip.y + 5);
  await page.mouse.down();
  await page.mouse.move(strip.x + strip.width / 4, strip.y + 5);
  await page.mouse.up();
  assert.equal(await flame(/^rest$/).count(), 0);
  assert.ok(Math.abs(parseFloat((await cells("compute"))[3]) - 25) < 2);
  await page.goBack();
  await page.getByRole("button", { name: "Tree" }).click();
  const branch = (name) => page.locator("#tree summary", { hasText: name });
  assert.match(await branch("rest").textContent(), /^66\.4%1\.004 s/);
  await branch("compute").click();
  assert.equal(await selected(), "compute");
  await page.locator("#library").selectOption({ label: "In or under [vdso]" });
  assert.match(await branch("compute").textContent(), /^0\.8%/);

  await open("threads.html");
  await page.locator("#thread").selectOption({ index: 1 });
  const share = parseFloat(await page.locator("#filter-hint").textContent());
  assert.ok(share > 5 && share < 95);
  await page.setViewportSize({ width: 420, height: 900 });
  assert.ok(await page.locator(".key").evaluateAll((keys) => keys.every((key) => key.getClientRects().length === 1)));

  await open("change.html");
  assert.ok((await page.locator("svg rect").count()) > 5 && (await page.locator("table tr").count()) > 2);

  await open("empty.html");
  await page.getByRole("button", { name: "Call graph" }).click();
  assert.match(await page.locator("#notes").textContent(), /102 of 102 samples/);

  assert.deepEqual(trouble, []);
} finally {
  await browser.close();
}
