"use strict";
// Text from the run goes into the page only through textContent.
(() => {
  // The live Space shows the first screen itself, above this page.
  document.querySelector(".hero").hidden = location.search === "?embedded";
  document.querySelectorAll(".hero nav a").forEach((link) =>
    link.addEventListener("click", (event) => {
      const section = document.querySelector(link.getAttribute("href"));
      section.tabIndex = -1;
      if (location.protocol !== "about:") return;
      // In a notebook's preview, following the link would load the notebook's own page.
      event.preventDefault();
      section.scrollIntoView();
      section.focus();
    }),
  );

  const data = document.getElementById("episodes");
  if (!data) return;
  const { problems, pictures, first } = JSON.parse(data.textContent);
  const ids = ["turn", "play", "position", "problem", "question", "expected"];
  const [slider, play, position, statement, question, expected] = ids.map((id) =>
    document.getElementById(id),
  );
  const buttons = [...document.querySelectorAll("[data-problem]")];
  let problem, timer;

  function element(tag, text, className = "") {
    return Object.assign(document.createElement(tag), { textContent: text, className });
  }

  function drawStage(card, wanted) {
    const episode = problem.episodes[card.dataset.stage];
    const step = Math.min(wanted, episode.turns.length);
    const { picture, score, critique } = episode.steps[step];
    const fill = (selector, text) => (card.querySelector(selector).textContent = text);
    const image = card.querySelector("img");
    image.hidden = picture === null;
    if (picture !== null) image.src = pictures[picture];
    fill(".score b", score);
    fill(".score span", step === episode.turns.length ? episode.result : "");
    fill(".critique", critique);
    fill(".flag", episode.flag);
    fill("pre", episode.turns[Math.max(step - 1, 0)].prompt);
    const rows = episode.turns.map((turn, index) => {
      const row = element("li", "", index === step - 1 ? "now" : index >= step ? "later" : "");
      const reply = element("code", turn.reply, turn.valid ? "text" : "text invalid");
      row.append(Object.assign(reply, { dir: "auto" }));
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
    slider.parentElement.hidden = longest === 1 && !pictures.length;
    statement.hidden = episodes[0].steps[0].picture !== null;
    document.getElementById("level").textContent = problem.level;
    const shown = statement.querySelector("img");
    if (shown) shown.hidden = !problem.picture;
    if (problem.picture) shown.src = problem.picture;
    question.textContent = problem.question;
    expected.hidden = !problem.answer;
    expected.lastElementChild.textContent = problem.answer;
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
