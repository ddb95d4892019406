"use strict";
// Runs the trained model with wllama. Text goes into the page only through textContent and value.
(() => {
  if (!location.protocol.startsWith("http")) return; // a page on disk may not fetch its neighbours
  const [load, progress, form, send, example, answer, status, data] =
    ["load", "progress", "form", "send", "example", "answer", "status", "settings"].map((name) =>
      document.getElementById(`ask-${name}`),
    );
  const settings = JSON.parse(data.textContent);
  const fields = [...form.querySelectorAll("textarea")];
  const PATIENCE = 60_000; // milliseconds without a byte, after which a download has failed
  let model, answering, examplesShown = 0;

  function say(text, failed = false) {
    status.textContent = text;
    status.classList.toggle("failed", failed);
  }

  // The Hub redirects large files to a CDN, whose headers may give neither their size nor type.
  async function download(name, type, onBytes) {
    const stalled = new AbortController();
    let timer = setTimeout(() => stalled.abort(), PATIENCE);
    const counter = new TransformStream({
      transform(chunk, controller) {
        clearTimeout(timer);
        timer = setTimeout(() => stalled.abort(), PATIENCE);
        onBytes(chunk.length);
        controller.enqueue(chunk);
      },
    });
    const response = await fetch(name, { signal: stalled.signal });
    if (!response.ok) throw new Error(`${name}: ${response.status}`);
    const blob = await new Response(response.body.pipeThrough(counter)).blob();
    if (blob.size !== settings.sizes[name]) throw new Error(`${name} isn't whole`);
    return blob.slice(0, blob.size, type);
  }

  async function downloadAll() {
    const { Wllama } = await import("./wllama/index.js");
    const make = (wasm) => {
      // Its own cache is unused, and would refuse a browser that has storage turned off.
      const wllama = new Wllama({ default: wasm }, { suppressNativeLog: true, cacheManager: {} });
      wllama.setCompat({ wasm, worker: "wllama/compat.js" });
      return wllama;
    };
    const runtime = make("any").getWorkerResources().compat ? "wllama/compat.wasm" : "wllama/main.wasm";
    progress.max = settings.sizes[runtime] + settings.sizes[settings.file];
    progress.value = 0;
    const count = (bytes) => {
      progress.value += bytes;
      const [done, total] = [progress.value, progress.max].map((size) => Math.ceil(size / 1e6));
      say(`Downloading: ${done} of ${total} MB.`);
    };
    const wasm = await download(runtime, "application/wasm", count);
    const weights = await download(settings.file, "", count);
    return [make(URL.createObjectURL(wasm)), weights];
  }

  async function start() {
    load.hidden = true;
    progress.hidden = form.hidden = false;
    say("Downloading.");
    let failure = "The download failed. Check your connection, and try again.";
    try {
      const [wllama, weights] = await downloadAll();
      failure = "The model couldn't start. It may be too large for this device, or the browser too old.";
      say("Starting the model.");
      progress.removeAttribute("value");
      // A question is read a batch at a time, and can be stopped only between two batches.
      await wllama.loadModel([weights], { n_ctx: settings.context, n_batch: 32, n_parallel: 1, n_gpu_layers: 0 });
      if (!wllama.getLoadedContextInfo().success) {
        await wllama.exit();
        throw new Error("llama.cpp refused the file");
      }
      model = wllama;
      send.disabled = false;
      say("The model is ready.");
    } catch (error) {
      console.warn(error);
      say(`${failure} The rest of this page works without it.`, true);
      load.hidden = false;
      form.hidden = true;
    }
    progress.hidden = true;
  }

  function isNoLabel(reply) {
    const plain = (text) => text.normalize("NFKC").toLowerCase().replace(/^["'`*\s]+|["'`*.!\s]+$/g, "").replace(/\s+/g, " ");
    return settings.labels.length > 0 && !settings.labels.map(plain).includes(plain(reply));
  }

  async function ask() {
    const values = fields.map((field) => field.value.trim());
    if (fields.length && !values.some(Boolean)) return say("Type a question first.");
    // The kit has applied the chat template already. A number stands for one of the fields.
    const fill = (pieces) => pieces.map((piece) => (typeof piece === "number" ? values[piece] : piece)).join("");
    let reply = fill(settings.replyStart), ending;
    answering = new AbortController();
    answer.textContent = "";
    send.textContent = "Stop";
    say("The model is answering.");
    try {
      await model.createCompletion({
        prompt: fill(settings.prompt),
        max_tokens: settings.maxNewTokens,
        temperature: 0,
        abortSignal: answering.signal,
        stream: true,
        onData({ choices: [choice] }) {
          if (answering.signal.aborted) return;
          answer.textContent = reply += choice?.text ?? "";
          ending ??= choice?.finish_reason;
        },
      });
      answering.signal.throwIfAborted();
      if (ending === "length") say("The reply was cut off at its length limit.");
      else if (!reply.trim()) say("The reply was empty.");
      else if (isNoLabel(reply)) say("That is not one of the labels.", true);
      else say("");
    } catch (error) {
      if (answering.signal.aborted) say("Stopped.");
      else if (/context size/.test(error.message)) say("That is too long for this model. Shorten it.", true);
      else say("The model failed to answer. Reload the page to try again.", true);
    }
    answering = null;
    send.textContent = "Ask";
  }

  load.hidden = false;
  say("");
  load.addEventListener("click", start);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!answering) return ask();
    answering.abort();
    say("Stopping.");
  });
  // The second half of a double click would undo the first.
  send.addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
  example?.addEventListener("click", () => {
    answering?.abort();
    answer.textContent = "";
    if (model) say("");
    const values = settings.examples[examplesShown++ % settings.examples.length];
    fields.forEach((field, index) => (field.value = values[index]));
  });
})();
