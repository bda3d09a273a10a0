// An image for a chat. In a request's JSON it becomes a data URL.

import { html } from "../lib/dom.js";

const THUMBNAIL = 160; // pixels

export class Picture {
  constructor(file) {
    this.file = file;
    this.prefix = `data:${file.type || "image/png"};base64,`;
  }

  async read() {
    const reader = new FileReader();
    await new Promise((resolve, reject) => {
      reader.onload = resolve;
      reader.onerror = () => reject(new Error(`${this.file.name} cannot be read`));
      reader.readAsDataURL(this.file);
    });
    this.url = this.prefix + reader.result.slice(reader.result.indexOf(",") + 1);
  }

  toJSON() {
    return this.url;
  }

  // A canvas, since the page's policy allows no image from a file.
  thumbnail() {
    const canvas = html("canvas", { role: "img", "aria-label": this.file.name, width: 0, height: 0 });
    createImageBitmap(this.file, { resizeHeight: THUMBNAIL, resizeQuality: "high" }).then(
      (bitmap) => Object.assign(canvas, { width: bitmap.width, height: bitmap.height }).getContext("2d").drawImage(bitmap, 0, 0),
      () => canvas.replaceWith(`${this.file.name}\n`), // The server reads formats that browsers do not.
    );
    return canvas;
  }
}
