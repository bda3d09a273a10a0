// The visible texts whose contrast with their background is below WCAG's 4.5, and how many were measured.
() => {
  const channels = (colour) => colour.match(/[\d.]+/g).map(Number);
  const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
  const luminance = (colour) =>
    [0.2126, 0.7152, 0.0722].reduce((sum, weight, at) => sum + weight * linear(channels(colour)[at] / 255), 0);
  const behind = (element) => {
    const colour = getComputedStyle(element).backgroundColor;
    return channels(colour)[3] === 0 ? behind(element.parentElement) : colour;
  };
  const ratio = (element) => {
    const [dark, light] = [getComputedStyle(element).color, behind(element)].map(luminance).sort((a, b) => a - b);
    return (light + 0.05) / (dark + 0.05);
  };
  const hasText = (element) => element.value || [...element.childNodes].some((node) => node.data?.trim());
  const texts = [...document.body.querySelectorAll("*")].filter((one) => one.checkVisibility() && hasText(one));
  return {
    measured: texts.length,
    faint: texts.filter((element) => ratio(element) < 4.5).map((element) => element.outerHTML),
    page: luminance(behind(document.body)),
  };
}
