"use strict";
// Text from the run goes into the page only through textContent.
(() => {
  const data = document.getElementById("episodes");
  if (!data) return;
  const { problems, pictures, first } = JSON.parse(data.textContent);
  const [slider, play, position, question] = ["turn", "play", "position", "question"].map((id) =>
    document.getElementById(id),
  );
  const buttons = [...document.querySelectorAll("[data-problem]")];
  let problem, timer;

  function element(tag, text, className = "") {
    return Object.assign(document.createElement(tag), { textContent: text, className });
  }

  function drawStage(card, step) {
    const episode = problem.episodes[card.dataset.stage];
    const shown = episode.turns.slice(0, step);
    const picture = (shown.at(-1) ?? episode).picture;
    const image = card.querySelector("img");
    image.hidden = picture === null;
    if (picture !== null) image.src = pictures[picture];
    card.querySelector(".score b").textContent = episode.score;
    card.querySelector("pre").textContent = (shown.at(-1) ?? episode.turns[0]).prompt;
    card.querySelector("details").hidden = !question.hidden;
    const rows = episode.turns.map((turn, index) => {
      const row = element("li", "", index === step - 1 ? "now" : index >= step ? "later" : "");
      row.append(element("code", turn.reply || "(empty)", turn.valid ? "" : "invalid"));
      if (turn.reward !== null) row.append(element("small", turn.reward, turn.sign));
      return row;
    });
    card.querySelector("ol").replaceChildren(...rows);
  }

  function draw() {
    const step = Number(slider.value);
    position.textContent = step ? `Step ${step} of ${slider.max}` : "Start";
    document.querySelectorAll("[data-stage]").forEach((card) => drawStage(card, step));
  }

  function stop() {
    timer = clearInterval(timer);
    play.textContent = "Play";
  }

  function choose(index) {
    stop();
    problem = problems[index];
    buttons.forEach((button, i) => button.setAttribute("aria-pressed", i === index));
    const episodes = Object.values(problem.episodes);
    const longest = Math.max(...episodes.map((episode) => episode.turns.length));
    slider.max = longest;
    slider.value = longest;
    question.hidden = pictures.length > 0 || longest > 1;
    question.textContent = episodes[0].turns[0].prompt;
    document.getElementById("note").textContent = problem.note;
    slider.parentElement.hidden = !question.hidden;
    draw();
  }

  function advance() {
    slider.stepUp();
    draw();
    if (slider.value === slider.max) stop();
  }

  buttons.forEach((button, index) => button.addEventListener("click", () => choose(index)));
  slider.addEventListener("input", () => {
    stop();
    draw();
  });
  play.addEventListener("click", () => {
    if (timer) return stop();
    if (slider.value === slider.max) slider.value = 0;
    draw();
    play.textContent = "Pause";
    timer = setInterval(advance, 900);
  });
  choose(first);
})();
