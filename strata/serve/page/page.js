// The chat and the live metrics. Text from the model or the user only ever becomes text nodes.

const $ = (id) => document.getElementById(id);
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const POLL_MS = 1000;

const history = [];
let running = null; // the AbortController of the answer that is being written

function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${$("key").value}` };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) $("locked").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const frames = (partial + read.value).split("\n\n");
    partial = frames.pop();
    for (const frame of frames) {
      if (frame === "data: [DONE]") return;
      if (frame.startsWith("data: ")) yield JSON.parse(frame.slice(6));
    }
  }
  throw new Error("The connection ended before the answer did.");
}

function shaded(entry) {
  const probability = Math.exp(entry.logprob);
  const span = element("span", "token", entry.token);
  span.style.setProperty("--share", percent(1 - probability));
  const lines = entry.top_logprobs.map((other) => `${percent(Math.exp(other.logprob))}  ${JSON.stringify(other.token)}`);
  span.title = [`Chosen: ${percent(probability)}`, ...lines].join("\n");
  return span;
}

function request(messages) {
  const system = $("system").value.trim();
  const given = (id) => $(id).value || null;
  return {
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    stream: true,
    reasoning_effort: given("effort"),
    temperature: given("temperature"),
    seed: given("seed"),
    max_tokens: given("cap"),
    logprobs: $("shade").checked,
    top_logprobs: $("shade").checked ? 5 : 0,
  };
}

function outcome({ timings, seed, choices }) {
  return [
    `${timings.predicted_n} tokens`,
    timings.predicted_per_second && `${timings.predicted_per_second.toFixed(1)} a second`,
    timings.draft_n && `${timings.draft_n_accepted} of ${timings.draft_n} drafts accepted`,
    `${timings.cache_n} of ${timings.cache_n + timings.prompt_n} prompt tokens reused`,
    `seed ${seed}`,
    choices[0].finish_reason === "length" && "cut short",
  ].filter(Boolean).join(" · ");
}

async function answer(text) {
  const log = $("log");
  const question = { role: "user", content: text };
  const reply = { role: "assistant", reasoning_content: "", content: "" };
  const places = { reasoning_content: element("details"), content: element("div", "content") };
  const [article, footer] = [element("article"), element("footer", "", "Reading…")];
  Object.assign(places.reasoning_content, { hidden: true, open: true }).append(element("summary", "", "Reasoning"));
  article.append(...Object.values(places), footer);
  log.append(element("article", "user", text), article);
  log.scrollTop = log.scrollHeight;

  running = new AbortController();
  $("send").textContent = "Stop";
  try {
    const body = JSON.stringify(request([...history, question]));
    const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
    for await (const chunk of chunks(response)) {
      if (chunk.error) throw new Error(chunk.error.message);
      const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      const { delta, logprobs } = chunk.choices[0];
      for (const [key, place] of Object.entries(places)) {
        if (!delta[key]) continue;
        reply[key] += delta[key];
        place.hidden = false;
        place.append(...(logprobs ? logprobs[key].map(shaded) : [delta[key]]));
        footer.textContent = "";
      }
      if (chunk.timings) footer.textContent = outcome(chunk);
      if (following) log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    const stopped = error.name === "AbortError";
    Object.assign(footer, { className: stopped ? "" : "error", textContent: stopped ? "Stopped" : error.message });
    if (!stopped) $("prompt").value ||= text;
  } finally {
    if (article.isConnected && (reply.content || reply.reasoning_content)) history.push(question, reply);
    running = null;
    $("send").textContent = "Send";
  }
}

function drawExperts({ layers, per_layer: across, cached, hits, misses }) {
  $("cache").hidden = !(layers && across);
  if ($("cache").hidden) return;
  const canvas = $("experts");
  const [wide, high] = [Math.ceil(512 / across), Math.ceil(256 / layers)];
  Object.assign(canvas, { width: across * wide, height: layers * high });
  const pen = canvas.getContext("2d");
  pen.fillStyle = getComputedStyle(canvas).color;
  const bits = atob(cached);
  let count = 0;
  for (let i = 0; i < layers * across; i++) {
    if (!(bits.charCodeAt(i >> 3) & (128 >> i % 8))) continue;
    pen.fillRect((i % across) * wide, Math.floor(i / across) * high, wide - 2 * (wide > 7), high - 2 * (high > 7));
    count++;
  }
  const rate = hits + misses ? `, ${percent(hits / (hits + misses))} hits` : "";
  $("legend").textContent = `${count} of ${layers * across} cached${rate}. A row is a layer.`;
}

async function watch() {
  for (let last = null; ; await new Promise((wake) => setTimeout(wake, POLL_MS))) {
    if (document.hidden) continue;
    try {
      if (!last) {
        const props = await (await call("props")).json();
        $("model").textContent = `${props.model_alias} on ${props.device}`;
      }
      const now = { ...(await (await call("status")).json()), time: performance.now() };
      const speed = last ? (1000 * (now.predicted_n - last.predicted_n)) / (now.time - last.time) : 0;
      $("speed").textContent = now.loaded ? `${Math.max(speed, 0).toFixed(1)} tokens/s` : "loading";
      $("drafts").textContent = now.draft_n ? percent(now.draft_n_accepted / now.draft_n) : "–";
      $("running").textContent = now.running;
      $("waiting").textContent = now.waiting;
      $("context").textContent = percent(1 - now.free_pages / now.pages);
      drawExperts(now.experts);
      last = now;
    } catch (error) {
      $("model").textContent = error instanceof TypeError ? "The server does not answer." : error.message;
      last = null;
    }
  }
}

$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = $("prompt").value;
  if (running) return running.abort();
  if (!text.trim()) return;
  $("prompt").value = "";
  answer(text);
});
$("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("ask").requestSubmit();
});
$("clear").addEventListener("click", () => {
  running?.abort();
  history.length = 0;
  $("log").replaceChildren();
});
$("shade").addEventListener("change", () => ($("scale").hidden = !$("shade").checked));
watch();
