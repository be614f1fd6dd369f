"""Palettes and procedural materials. A material function returns the color of a whole canvas: float32 [3, H, W]."""

import numpy as np

from oil.builtin.canvas import Box, Canvas, clip_unit, evaluate_triangle_wave

WHITE = (0xDCDCD8, 0xD8D4C8, 0xD0D4D8)
BLACK = (0x1E1E20, 0x28282A, 0x202428)
STEEL = (0x9A9EA2, 0x84888C, 0xB0B2B2)
PLASTER = (0xD8D6D0, 0xCCC8BC, 0xD4C8A8, 0xB8B8B4, 0xC4B090, 0xB4BCC0, 0xB89484, 0xA4B0A0, 0x8C9094, 0xE0DEDA)
STONE = (0x9C9A94, 0x868480, 0xB0A898, 0x6C6C6C, 0xA89888, 0xBCB8B0, 0x505254, 0x94786C)
BRICK = (0x84584C, 0x946C58, 0x74483C, 0xA88C6C, 0x747474, 0x84604E)
WOOD = (0x8C6444, 0x644430, 0xB08C60, 0x48302A, 0xC0A47C, 0x74503C, 0x847868)
PAINT = (0x34503E, 0x38547C, 0x7C302C, 0x4C5054, 0xC8C8C4, 0x2C2E30, 0x6C8494, 0x949894, 0xC0B89C)
PRINT = (0xA43834, 0x345490, 0xC4A850, 0x3C7050, 0xB87040, 0x4C90B8, 0x2C3450, 0x842C3C)
FABRIC = (0x24262C, 0x2C3858, 0x842C34, 0x585C64, 0x5C4470, 0x4878A0, 0xC08898, 0xB4A88C, 0x3C5C50, 0x303034)


def generate_plaster(canvas: Canvas) -> np.ndarray:
    """Return a random RGB texture of painted plaster, float32 [3, H, W] at the size of `canvas`."""
    texture = 1 + 0.014 * canvas.sample_noise(16, 16, 4)
    return canvas.sampler.sample_color(PLASTER) * texture


def generate_concrete(canvas: Canvas) -> np.ndarray:
    """Return a random RGB texture of mottled, porous concrete, float32 [3, H, W] at the size of `canvas`."""
    pores = clip_unit(canvas.sample_noise(2, 2, 2) - 1.2)
    texture = 1 + 0.05 * canvas.sample_noise(32, 32, 5) + 0.025 * canvas.sample_noise(8, 64, 3) - 0.12 * pores
    return canvas.sampler.sample_color(STONE) * texture


def generate_stone(canvas: Canvas) -> np.ndarray:
    """Return a random RGB texture of speckled, veined granite, float32 [3, H, W] at the size of `canvas`."""
    veins = clip_unit(1 - 4 * np.abs(canvas.sample_noise(64, 48, 5)))
    texture = 1 + 0.04 * canvas.sample_noise(2, 2, 2) + 0.035 * canvas.sample_noise(16, 16, 4)
    return canvas.sampler.sample_color(STONE) * (texture - canvas.sampler.sample_uniform(0, 0.1) * veins)


def generate_wood(canvas: Canvas, is_vertical: bool = True) -> np.ndarray:
    """Return a random RGB texture of vertical or horizontal wood grain, float32 [3, H, W] at the size of `canvas`."""
    grain = canvas.sample_noise(64, 8, 3) if is_vertical else canvas.sample_noise(8, 64, 3)
    return canvas.sampler.sample_color(WOOD) * (1 + 0.06 * grain + 0.03 * canvas.sample_noise(32, 32, 4))


def generate_paint(canvas: Canvas, palette: tuple[int, ...] = PAINT) -> np.ndarray:
    """Return an RGB texture of paint, float32 [3, H, W] at the size of `canvas`, in a random 0xRRGGBB of `palette`."""
    sheen = canvas.sample_noise(96, 24, 3).clip(0, 3)
    return canvas.sampler.sample_color(palette) * (1 + 0.015 * canvas.sample_noise(16, 16, 4)) + 0.03 * sheen


def generate_steel(canvas: Canvas) -> np.ndarray:
    """Return a random RGB texture of brushed steel, float32 [3, H, W] at the size of `canvas`."""
    return canvas.sampler.sample_color(STEEL) * (0.9 + 0.15 * canvas.sample_noise(256, 16, 3))


def generate_glass(canvas: Canvas) -> np.ndarray:
    """Return a random RGB texture of dark glass with sky reflections, float32 [3, H, W] at the size of `canvas`."""
    sky = clip_unit(0.4 + 0.2 * canvas.sample_noise(96, 96, 2) + 0.15 * canvas.sample_noise(96, 24, 3))
    interior = canvas.sampler.sample_color((0x20282A, 0x2C3434)) * (1 + 0.2 * canvas.sample_noise(32, 32, 4))
    return interior + canvas.sampler.sample_color((0x404A54, 0x2C3238, 0x58646C)) * sky


def generate_brick(canvas: Canvas) -> np.ndarray:
    """Return a random RGB texture of brickwork, float32 [3, H, W] at the size of `canvas`."""
    sampler = canvas.sampler
    course_height = sampler.sample_uniform(0.065, 0.09)
    tone, joints = _generate_grid(canvas, course_height, 3.1 * course_height, stagger=0.5)
    bricks = sampler.sample_color(BRICK) * (1 + 0.32 * tone + 0.05 * canvas.sample_noise(4, 4, 3))
    mortar = sampler.sample_color(STONE[:3]) * sampler.sample_uniform(0.55, 1.05)
    return bricks + (mortar - bricks) * (joints * (0.65 + 0.12 * canvas.sample_noise(16, 16, 4)))


def generate_masonry(canvas: Canvas) -> np.ndarray:
    """Return a random RGB texture of rough stone blocks, float32 [3, H, W] at the size of `canvas`."""
    block_height = canvas.sampler.sample_uniform(0.14, 0.3)
    tone, joints = _generate_grid(canvas, block_height, 2 * block_height, stagger=0.43, roughness=0.006)
    texture = (1 + 0.28 * tone + 0.07 * canvas.sample_noise(8, 8, 3)) * (1 - 0.4 * joints)
    return canvas.sampler.sample_color(STONE) * texture


def generate_tiles(canvas: Canvas) -> np.ndarray:
    """Return a random RGB texture of stone or glazed wall tiles, float32 [3, H, W] at the size of `canvas`."""
    sampler = canvas.sampler
    tile_height = sampler.sample_uniform(0.15, 0.6)
    tone, joints = _generate_grid(canvas, tile_height, tile_height * sampler.choose_item((1, 1.5, 2)))
    material = sampler.choose_item((generate_stone, generate_stone, generate_plaster))
    return material(canvas) * ((1 + 0.11 * tone) * (1 - 0.3 * joints))


def generate_planks(canvas: Canvas) -> np.ndarray:
    """Return a random RGB texture of vertical or horizontal boards, float32 [3, H, W] at the size of `canvas`."""
    board_width = canvas.sampler.sample_uniform(0.1, 0.2)
    is_vertical = canvas.sampler.sample_bool(0.6)
    tone, joints = _generate_grid(canvas, *((9, board_width) if is_vertical else (board_width, 9)))
    return generate_wood(canvas, is_vertical) * ((1 + 0.22 * tone) * (1 - 0.5 * joints))


def generate_sheet_metal(canvas: Canvas) -> np.ndarray:
    """Return a random RGB texture of painted, corrugated metal, float32 [3, H, W] at the size of `canvas`."""
    phase = canvas.x / canvas.sampler.sample_uniform(0.1, 0.22)
    ribs = 0.14 * clip_unit(1 - 7 * evaluate_triangle_wave(phase))
    grooves = 0.25 * clip_unit(1 - 7 * evaluate_triangle_wave(phase + 0.2))
    return generate_paint(canvas) * (1 + ribs - grooves)


def _generate_grid(
    canvas: Canvas, cell_height: float, cell_width: float, stagger: float = 0, roughness: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return two [H, W] maps of a brick pattern: each cell's random brightness in [-0.5, 0.5), and a joint mask.

    Cell sizes are in meters. Each row is shifted by `stagger` cells, and the joints, in [0, 1], are displaced by about
    `roughness` meters.
    """
    sampler = canvas.sampler
    y = canvas.y + roughness * canvas.sample_noise(16, 16, 4) if roughness else canvas.y
    row = y / cell_height + sampler.sample_uniform(1, 2)
    column = canvas.x / cell_width + sampler.sample_uniform(1, 2) + np.floor(row) * stagger
    tone = (sampler.sample_array(1024) - 0.5).take((row.astype(np.intp) * 37 + column.astype(np.intp)) & 1023)
    distance = np.minimum(evaluate_triangle_wave(row) * cell_height, evaluate_triangle_wave(column) * cell_width)
    return tone, clip_unit(1.1 - distance * (0.9 * canvas.pixels_per_meter))


def draw_poster(canvas: Canvas, box: Box) -> None:
    """Draw a random poster on `canvas` in `box`, in meters: a headline, sometimes an image, and small print."""
    sampler = canvas.sampler
    left, top, right, bottom = box
    height = bottom - top
    margin = 0.08 * (right - left)
    paper = sampler.sample_color(WHITE)
    accent = sampler.sample_color(PRINT)
    is_inverted = sampler.sample_bool(0.4)
    background, ink = (accent, paper) if is_inverted else (paper, sampler.sample_color(BLACK) + 0.15)
    canvas.draw_box(box, background * (1 + 0.03 * canvas.sample_noise(32, 32, 4)), shadow=0.008)
    has_header = not is_inverted and sampler.sample_bool(0.5)
    if has_header:
        canvas.draw_box((left, top, right, top + 0.26 * height), accent)
    headline = left + margin, top + 0.08 * height, right - margin, top + 0.26 * height
    canvas.draw_text(headline, min(0.18 * height, 0.16), paper if is_inverted or has_header else accent)
    text_top = top + 0.32 * height
    if height > 0.35 and sampler.sample_bool(0.6):
        weight = clip_unit(0.5 + 0.8 * canvas.sample_noise(24, 24, 3))
        first_color = sampler.sample_color(PRINT + WOOD)
        image = first_color + (sampler.sample_color(PLASTER) - first_color) * weight
        image *= 0.9 + 0.15 * canvas.sample_noise(8, 8, 3)
        canvas.draw_box((left + margin, text_top, right - margin, top + 0.68 * height), image)
        text_top = top + 0.73 * height
    body = left + margin, text_top, right - margin, bottom - 0.05 * height
    canvas.draw_text(body, sampler.sample_uniform(0.04, 0.07), ink)
