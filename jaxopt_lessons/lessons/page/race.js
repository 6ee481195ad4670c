// Plays a race. The whole paths stay in the page as they are, for print.
for (const figure of document.querySelectorAll(".race")) {
  const SECONDS = 8;
  const REST_SECONDS = 2;
  const button = figure.querySelector("button");
  const slider = figure.querySelector("input");
  const lastStep = Number(slider.max);
  const runners = [...figure.querySelectorAll(".runner")].map((runner) => ({
    points: runner.querySelector(".whole").getAttribute("points").split(" "),
    line: runner.querySelector(".so-far"),
    head: runner.querySelector(".head"),
  }));
  const show = (step) => {
    slider.value = slider.nextElementSibling.value = step;
    for (const { points, line, head } of runners) {
      const covered = points.slice(0, step + 1);
      line.setAttribute("points", covered.join(" "));
      head.setAttribute("d", `M${covered.at(-1)}h0`);
    }
  };

  let timer = null;
  const pause = () => {
    clearInterval(timer);
    timer = null;
    button.textContent = "Play";
  };
  const play = () => {
    // The step grows as the square of the time, since most of the distance is covered early.
    const played = SECONDS * Math.sqrt((slider.valueAsNumber % lastStep) / lastStep);
    const start = performance.now() / 1000 - played;
    timer = setInterval(() => {
      const seconds = (performance.now() / 1000 - start) % (SECONDS + REST_SECONDS);
      show(Math.round(lastStep * Math.min(seconds / SECONDS, 1) ** 2));
    }, 50);
    button.textContent = "Pause";
  };
  button.addEventListener("click", () => (timer === null ? play() : pause()));
  slider.addEventListener("input", () => {
    pause();
    show(slider.valueAsNumber);
  });
  show(lastStep);
  if (!matchMedia("(prefers-reduced-motion: reduce)").matches) play();
}
