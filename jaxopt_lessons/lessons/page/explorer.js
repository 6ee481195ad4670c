// Shows the stored run that an explorer's sliders point at.
for (const figure of document.querySelectorAll(".explorer")) {
  const runs = JSON.parse(figure.querySelector("script").textContent);
  const show = () => {
    let index = 0;
    for (const slider of figure.querySelectorAll("input")) {
      const values = JSON.parse(slider.dataset.values);
      index = index * values.length + slider.valueAsNumber;
      slider.nextElementSibling.value = slider.ariaValueText = values[slider.valueAsNumber];
    }
    const [points, outcome] = runs[index];
    figure.querySelector("polyline").setAttribute("points", points);
    // A line of length zero with round ends is a dot.
    const dots = points.split(" ").map((point) => `M${point}h0`);
    figure.querySelector(".steps").setAttribute("d", dots.join(""));
    for (const layer of figure.querySelectorAll(".last")) {
      layer.setAttribute("d", dots.slice(-2).join(""));
    }
    figure.querySelector(".outcome").textContent = outcome;
  };
  figure.addEventListener("input", show);
  addEventListener("pageshow", show);
}
